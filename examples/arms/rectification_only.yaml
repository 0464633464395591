# ControlNet with ReCon's rectification.
data:
  init_args:
    generator:
      init_args:
        region_attention: false
        final_check: false
