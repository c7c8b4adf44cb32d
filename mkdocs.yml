site_name: jaxlowp
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
extra_css: [style.css]
nav:
  - Start here:
      - Overview: index.md
      - tour.md
      - which-call.md
      - questions.md
      - glossary.md
  - Quantizing:
      - models.md
      - choosing.md
      - calibration.md
      - quantization.md
      - reports.md
  - Training:
      - training.md
      - audit.md
  - Number formats:
      - conversions.md
      - custom-dtypes.md
      - simulation.md
      - blame.md
      - tensor-cores.md
  - Files and published models:
      - checkpoints.md
      - language-models.md
      - gguf.md
  - Notebooks:  # docs/notebooks is a link to the folder
      - notebooks/1_formats.ipynb
      - notebooks/2_training.ipynb
      - notebooks/3_quantize_smollm2.ipynb
      - notebooks/4_qlora.ipynb
      - notebooks/5_simulation.ipynb
  - Reference:
      - api.md
      - devices.md
      - benchmarks.md
      - upgrading.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocs-jupyter:  # shows the saved outputs, and runs nothing
      include: ["*.ipynb"]
      cache: false
      no_prompt: true
      remove_tag_config:
        remove_cell_tags: [setup]
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            docstring_section_style: list
