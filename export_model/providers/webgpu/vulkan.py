"""Asking Vulkan for its adapters, since the plugin does not tell which one it takes."""

from __future__ import annotations

import ctypes
import functools
import logging
import struct

from export_model.providers.provider import GraphicsAdapter

logger = logging.getLogger(__name__)
_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4
_INSTANCE_CREATE_INFO = struct.Struct("iPIPIPIP")
_PROPERTIES = struct.Struct("16xi256s")
"""The start of VkPhysicalDeviceProperties: the adapter's type, and its name."""
_PROPERTIES_BUFFER_BYTES = 4096
_MAX_ADAPTERS = 64


@functools.cache
def adapters() -> list[GraphicsAdapter]:
    """List the adapters as WebGPU prefers them: discrete, integrated, others, then software."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        logger.debug("Vulkan did not load: %s", error)
        return []
    instance, request = ctypes.c_void_p(), _INSTANCE_CREATE_INFO.pack(1, *[0] * 7)
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    count, handles = ctypes.c_uint32(_MAX_ADAPTERS), (ctypes.c_void_p * _MAX_ADAPTERS)()
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
    devices = []
    for handle in [] if failed else handles[: count.value]:
        properties = ctypes.create_string_buffer(_PROPERTIES_BUFFER_BYTES)
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        devices.append(_PROPERTIES.unpack_from(properties))
    vulkan.vkDestroyInstance(instance, None)
    devices.sort(key=lambda device: {_DISCRETE: 0, _INTEGRATED: 1, _SOFTWARE: 3}.get(device[0], 2))
    return [
        GraphicsAdapter(name.partition(b"\0")[0].decode(errors="replace"), kind == _SOFTWARE)
        for kind, name in devices
    ]
