site_name: lightning-synth
theme:
  name: readthedocs
nav:
  - index.md
  - Guides: [detection.md, paste.md, classification.md, pilot.md, data.md, datasets.md, validation.md, training.md, tasks.md, callbacks.md, cli.md, report.md, backends.md, pipelines.md]
  - Evidence: [results.md, performance.md]
  - Reference: [pool.md, architecture.md, models.md, api.md]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false
