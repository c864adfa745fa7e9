"""`python -m benchmarks.heart_psnr RUN COHORT`: each arm's PSNR over the heart, on one split.

The heart is the box around a scan's outlines, widened by ten pixels.
"""

import sys

import numpy as np
import pandas as pd
from scipy import ndimage
from skimage.metrics import peak_signal_noise_ratio

import scantrial

run, cohort = scantrial.Run(sys.argv[1]), scantrial.Cohort(sys.argv[2])
rows = pd.read_csv(run.predictions, dtype={"patient": str})
for place, row in rows.iterrows():
    index = [member.patient for member in cohort.members].index(row["patient"])
    scan, drawn = cohort.scan(index), (cohort.segmentation(index) > 0).any(axis=(0, 1))
    (box,) = ndimage.find_objects(ndimage.maximum_filter(drawn, 21).astype(int))
    made = run.model(row["arm"]).image(scan)[..., *box]
    true = np.abs(scan.image()[:, 0][..., *box])
    rows.loc[place, "heart"] = peak_signal_noise_ratio(true, made, data_range=true.max())
table = rows.pivot_table("heart", "patient", "arm", margins=True, margins_name="mean")
print(table.drop(columns="mean").round(2))
