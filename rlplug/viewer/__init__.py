"""`rlplug view`: a local site for reading runs. It only reads, and only within its folder."""
