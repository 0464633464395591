# ReCon as in the paper, without the final check.
data:
  init_args:
    generator:
      init_args:
        final_check: false
