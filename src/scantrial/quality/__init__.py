"""The quality gate, which says whether a scan is good enough or should be repeated.

`model.QualityModel` scores noise and motion and detects artefacts, and `verdicts` turns the results
into pass, moderate or fail.
"""
