"""Tests of the docs: the guide's commands, the links and the generated pages."""
