# The turbo preset of ReCon or BOB.
data:
  init_args:
    generator:
      init_args:
        speed: turbo
