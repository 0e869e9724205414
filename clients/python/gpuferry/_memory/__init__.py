"""The caller's memory: describe it, allocate it, export it as handles, or serve it by copying."""
