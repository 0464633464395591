# BOB, generating each class only in the contexts of its training images.
data:
  init_args:
    generator:
      init_args:
        marginalize_context: false
