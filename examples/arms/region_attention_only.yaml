# ControlNet with ReCon's region attention, and no checks.
data:
  init_args:
    generator:
      init_args:
        rectify_at: []
        erase_false_positives: false
        final_check: false
