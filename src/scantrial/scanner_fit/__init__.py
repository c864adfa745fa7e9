"""`scantrial scanner fit`: a scanner's parameters, from patients scanned at high and low field.

`pairs` reads and registers the scans, `estimation` fits the parameters to their `features`, and
`validation` compares the result with patients who were left out. `verdicts` judges that, and the
pairs' `anatomy_match`. `fit` runs these in turn.
"""
