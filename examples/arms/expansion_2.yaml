data:
  init_args:
    expansion: 2
