"""All code that differs between platforms. The shim's equivalent is `platform.cpp`.

The macOS and Windows branches are type-checked, but have never been run on those systems.
"""
