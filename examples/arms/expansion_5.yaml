data:
  init_args:
    expansion: 5
