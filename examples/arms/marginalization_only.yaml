# BOB, fine-tuned without contexts.
data:
  init_args:
    generator:
      init_args:
        preserve_context: false
