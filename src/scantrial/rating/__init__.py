"""Collects people's ratings of pictures, on a local web page.

`questionnaire`, `answers` and `server` handle any pictures and questions, and know nothing of arms
or patients. `reader_study` fills a questionnaire with blinded slices and analyses its answers.
`quality` asks the quality gate's questions.
"""
