"""The kernel language, and the Builder through which every front end emits."""
