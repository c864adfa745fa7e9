"""Folders of scans as people and public data sets lay them out."""
