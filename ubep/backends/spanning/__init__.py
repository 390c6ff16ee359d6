"""The engine for a group that spans several fabrics. A token crosses the network once for each of them."""
