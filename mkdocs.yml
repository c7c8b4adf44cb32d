site_name: jaxlowp
strict: true
theme:
  name: material
  font: false
nav:
  - index.md
  - choosing.md
  - conversions.md
  - simulation.md
  - tensor-cores.md
  - quantization.md
  - models.md
  - calibration.md
  - language-models.md
  - gguf.md
  - training.md
  - checkpoints.md
  - audit.md
  - reports.md
  - devices.md
  - benchmarks.md
  - api.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
