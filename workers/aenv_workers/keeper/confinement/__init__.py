"""What a VMM process may see and use: its namespaces, root folder, uid and cgroups."""
