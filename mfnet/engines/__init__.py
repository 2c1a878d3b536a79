"""One module a backend. Each can say whether it is usable here, build a bundle and load one."""
