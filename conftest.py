"""The laws in `properties/` and `golden/` are collected by the plugin that the package installs."""

pytest_plugins = ["pytester"]
