"""Tests of what is shipped: the wheel, images, manifests, dashboards and the Ray fleet."""
