site_name: jaxframes
site_description: Environment transforms for reinforcement learning in JAX
site_dir: build/docs
use_directory_urls: false  # So that the built pages also open from disk.
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: {primary: teal}
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_examples.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - migrating.md
  - Concepts:
      - concepts.md
      - transforms.md
      - glossary.md
  - Jobs:
      - training.md
      - replay.md
      - starts.md
      - storage.md
      - checkpoints.md
      - agents.md
      - ecosystem.md
      - games.md
      - robot.md
      - onnx.md
      - learning.md
  - Going further:
      - debugging.md
      - extending.md
      - architecture.md
      - performance.md
  - Reference:
      - reference/core.md
      - reference/streams.md
      - reference/transforms.md
      - reference/multiagent.md
      - reference/data.md
      - reference/adapters.md
      - reference/export.md
      - reference/tools.md
      - reference/limits.md
      - reference/conformance.md
      - reference/format.md
      - reference/cpp.md
