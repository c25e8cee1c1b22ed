"""A signature for each kind of op. Importing a module registers its rules."""
