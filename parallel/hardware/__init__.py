"""How fast a device and its network are: the profiles that are shipped, and measuring one."""
