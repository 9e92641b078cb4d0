load_from:
  - python_module:
      module_name: backfills.definitions
      working_directory: .
