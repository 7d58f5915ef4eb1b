"""How well the presets predict measured chips, and fitting a hardware file to measurements."""
