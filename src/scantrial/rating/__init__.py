"""Asking people about pictures, on a local web page.

`booklet`, `answers` and `server` serve any pictures and questions, and know nothing of arms or
patients. `reader_study` fills a booklet with blinded slices, and analyses its answers.
`quality` asks the quality gate's questions.
"""
