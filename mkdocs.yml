site_name: scantrial
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, toc: {permalink: true}]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Start: index.md
  - Guides:
      - guides/shorten.md
      - guides/own-model.md
      - guides/low-field.md
      - guides/reproduce.md
      - guides/beside-the-scanner.md
  - Understanding: [concepts.md, sequences.md, statistics.md, results.md, papers.md, glossary.md]
  - Data: [cohorts.md, formats.md, inserted-lesions.md]
  - Scanning: [protocols.md, scanners.md, trajectories.md, reconstruction.md]
  - Reading: [readers.md, own-reader.md, cardiac.md, quality.md, reader-study.md, serving.md]
  - Trials: [studies.md, shortest-scan.md, runs.md, report.md, scale.md]
  - Reference: [study-reference.md, python.md, architecture.md]
