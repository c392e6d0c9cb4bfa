site_name: tinygrad_ml

theme:
  name: mkdocs
  highlightjs: false  # it would load from the network; Pygments colours the code instead
extra_css: [style.css]
use_directory_urls: false  # so that site/index.html can be opened without a server
exclude_docs: "*.py*"
hooks: [docs/reference/check_docstrings.py]

nav:
  - Home: index.md
  - Learn:
      - Tutorial: tutorial.md
      - Backpropagation: backprop.md
      - Gallery: gallery.md
      - Demos: demos.md
      - From other libraries: migrating.md
  - Gradients:
      - Gradients: gradients.md
      - Operations: operations.md
      - Transforms: transforms.md
      - Drawing: drawing.md
      - Checking gradients: gradcheck.md
  - Networks:
      - Networks: networks.md
      - Distributions: distributions.md
      - Optimisers: optimisers.md
      - Training: training.md
      - Why a network does not learn: diagnose.md
      - Checkpoints: checkpoints.md
      - Exporting to ONNX: onnx.md
      - Compiling: jit.md
      - Control flow: control-flow.md
  - Estimators:
      - Error estimates: statistics.md
      - Classical classifiers: classifiers.md
      - Networks as estimators: network-estimators.md
  - Inside:
      - Architecture: architecture.md
      - The compiler: compiler.md
      - Speed: speed.md
      - Platforms: platforms.md
  - Reference:
      - Values and gradients: reference/engine.md
      - Operations: reference/operations.md
      - Drawing and checking: reference/seeing.md
      - nn: reference/nn.md
      - distributions: reference/distributions.md
      - optim: reference/optim.md
      - Training and compiling: reference/training.md
      - stats: reference/stats.md
      - estimators: reference/estimators.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      toc_depth: 2

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference/extensions.py]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            line_length: 90
