# This profile sets nothing. The sweep must specify its model and data, and all other keys keep their defaults.
base: {}
