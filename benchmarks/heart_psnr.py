"""`python -m benchmarks.heart_psnr RUN COHORT` prints each arm's PSNR over the heart.

The run must have one split. The heart is the box around a scan's segmentation, widened by ten
pixels.
"""

import sys

import numpy as np
import pandas as pd
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio

import scantrial

MARGIN_PIXELS = 10

run, cohort = scantrial.Run(sys.argv[1]), scantrial.Cohort(sys.argv[2])
patients = [member.patient for member in cohort.members]
rows = pd.read_csv(run.predictions, dtype={"patient": str})
for number, row in rows.iterrows():
    index = patients.index(row["patient"])
    scan, is_heart = cohort.scan(index), (cohort.segmentation(index) > 0).any(axis=(0, 1))
    widened = ndimage.maximum_filter(is_heart, 2 * MARGIN_PIXELS + 1)
    (box,) = ndimage.find_objects(widened.astype(int))
    images = run.model(row["arm"]).image(scan)[..., *box]
    reference = np.abs(scan.image()[:, 0][..., *box])
    psnr = peak_signal_noise_ratio(reference, images, data_range=reference.max())
    rows.loc[number, "heart"] = psnr
table = rows.pivot_table("heart", "patient", "arm", margins=True, margins_name="mean")
print(table.drop(columns="mean").round(2))
