"""Pure array functions. This is the only package that asks which kind of device it runs on."""
