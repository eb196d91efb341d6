"""What the device refuses, with the codes that CANN gives."""


class Fault(Exception):
    status = 507011  # ACL_ERROR_RT_MODEL_EXECUTE


class OutOfMemory(Fault):
    """The host may free some and ask again."""

    status = 207001  # ACL_ERROR_RT_MEMORY_ALLOCATION


class NoSuchDevice(Fault):
    status = 107001  # ACL_ERROR_RT_INVALID_DEVICEID
