site_name: torcharena
site_description: Make a PyTorch step fit in memory, and see where the memory went.
site_dir: target/site
# So that the pages also work when opened from the disk.
use_directory_urls: false

theme:
  name: material
  # Web fonts would be fetched from another host.
  font: false
  icon:
    logo: material/memory
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo

extra:
  generator: false
extra_css:
  - style.css

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # Read the source. Importing it would need torch and a built extension.
            allow_inspection: false
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

hooks:
  - docs/hooks.py
exclude_docs: |
  hooks.py
  __pycache__/

watch:
  - CHANGELOG.md
  - python

nav:
  - Start here:
      - Overview: index.md
      - installing.md
      - tutorial.md
  - How to:
      - memory-limit.md
      - fitting.md
      - profiling.md
      - leaks.md
      - limiting.md
      - adopting.md
      - freeing.md
      - gpus.md
      - trainers.md
      - notebooks.md
      - testing.md
      - serving.md
      - rust.md
  - Reference:
      - reference.md
      - Python API:
          - api/arenas.md
          - api/budgets.md
          - api/handles.md
          - api/inspection.md
          - api/errors.md
          - api/callbacks.md
      - reference/commands.md
      - reference/settings.md
      - reference/release-rules.md
      - reference/threads.md
      - reference/reports.md
      - limits.md
  - Explanation:
      - explanation/arenas.md
      - explanation/paging.md
      - explanation/spilling.md
      - explanation/job-report.md
      - explanation/leak-detection.md
      - in-your-process.md
      - performance.md
  - The project:
      - Changelog: changelog.md
      - architecture.md
      - releasing.md
