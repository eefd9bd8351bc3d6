site_name: placed-trainer
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
strict: true
validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: # The second leaves out the methods that only the trainer calls.
              - "!^_"
              - "!^(announce_results|build_on_host|check_training_rows|fingerprint|pin_memory|record.*|rows_in_latest|run_calls|set_progress|stored_rows|ungrouped)$"

nav:
  - index.md
  - tutorial.md
  - from-lightning.md
  - How to:
      - how-to/placement.md
      - how-to/shared-machine.md
      - how-to/rehearse.md
      - how-to/will-it-fit.md
      - how-to/several-gpus.md
      - how-to/data-files.md
      - how-to/clicks.md
      - how-to/many-labels.md
      - how-to/recommend.md
      - how-to/own-model.md
      - how-to/tasks.md
      - how-to/callbacks.md
      - how-to/python.md
      - how-to/notebook.md
      - how-to/experiments.md
      - how-to/resume.md
      - how-to/use-a-model.md
      - how-to/export.md
      - how-to/fine-tuning.md
  - Reference:
      - reference/keys.md
      - reference/api.md
      - reference/command.md
      - reference/training.md
      - reference/data.md
      - reference/checkpoints.md
      - reference/formats.md
      - reference/placement.md
      - reference/distributed.md
      - reference/simulation.md
      - reference/memory.md
  - More:
      - troubleshooting.md
      - performance.md
      - scores.md
      - architecture.md
