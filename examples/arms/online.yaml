data:
  init_args:
    mode: online
