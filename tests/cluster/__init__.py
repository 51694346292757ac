"""Ray nodes on separate hosts, made of network namespaces."""
