"""Reads NVIDIA GPUs through NVML, the driver's own library, without starting a process."""

import ctypes
import struct

from orchestrator.gpu.vendor import GpuQueryError, GpuReading, GpuReadings

_LIBRARY = "libnvidia-ml.so.1"
_UUID_BYTES = 96
_SM_CLOCK, _MEMORY_CLOCK, _DIE_SENSOR = 1, 2, 0
_POWER_CAP, _HARDWARE_SLOWDOWN, _THERMAL_SLOWDOWN, _POWER_BRAKE = 0x4, 0x8, 0x20 | 0x40, 0x80
_AVERAGE_POWER_FIELD, _MODULE_SCOPE = 185, 1
# nvmlFieldValue_t: the field, its scope, two times, the value's type, a status and the value.
_FIELD_VALUE = struct.Struct("II16xIi8s")
_VALUE_CODES = {0: "d", 1: "I", 2: "L", 3: "Q"}
# More than nvmlPciInfo_t, which starts with the address as text.
_PCI_INFO_BYTES = 128


def _name_reasons(mask: int) -> list[str]:
    # The hardware slowdown bit is also set along with the thermal one.
    is_hardware = mask & _POWER_BRAKE or (mask & _HARDWARE_SLOWDOWN and not mask & _THERMAL_SLOWDOWN)
    reasons = {"power_cap": mask & _POWER_CAP, "thermal": mask & _THERMAL_SLOWDOWN, "hardware": is_hardware}
    return [reason for reason, is_active in reasons.items() if is_active]


class NvmlSensors:
    """Raises GpuQueryError if the library is missing or the driver does not respond."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise GpuQueryError(str(error)) from None
        count = ctypes.c_uint()
        if status := self._library.nvmlInit_v2() or self._library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            raise GpuQueryError(f"NVML fails with status {status}")
        self._devices: dict[str, tuple[ctypes.c_void_p, str]] = {}
        for index in range(count.value):
            handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
            status = self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            if not (status or self._library.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)):
                self._devices[str(index)] = handle, uuid.value.decode()

    def read_gpus(self) -> GpuReadings:
        return {index: self._read_gpu(handle, uuid) for index, (handle, uuid) in self._devices.items()}

    def read_module_watts(self) -> dict[str, float]:
        """Return the mean power of the last second of each GPU's superchip, by the GPU's PCI address."""
        watts_by_address = {}
        for handle, _ in self._devices.values():
            field = ctypes.create_string_buffer(_FIELD_VALUE.pack(_AVERAGE_POWER_FIELD, _MODULE_SCOPE, 0, 0, b""))
            pci_info = ctypes.create_string_buffer(_PCI_INFO_BYTES)
            status = self._library.nvmlDeviceGetFieldValues(handle, 1, field)
            *_, value_type, field_status, value = _FIELD_VALUE.unpack_from(field.raw)
            status = status or field_status or self._library.nvmlDeviceGetPciInfo_v3(handle, pci_info)
            if not status and (code := _VALUE_CODES.get(value_type)):
                watts_by_address[pci_info.value.decode().lower()] = struct.unpack_from(code, value)[0] / 1000
        return watts_by_address

    def _read_gpu(self, handle: ctypes.c_void_p, uuid: str) -> GpuReading:
        milliwatts = self._query_device("PowerUsage", handle)
        mask = self._query_device("CurrentClocksEventReasons", handle, kind=ctypes.c_ulonglong)
        if mask is None:
            # The name before driver 535.
            mask = self._query_device("CurrentClocksThrottleReasons", handle, kind=ctypes.c_ulonglong)
        return GpuReading(
            uuid=uuid,
            power_w=None if milliwatts is None else milliwatts / 1000,
            utilization_pct=self._query_device("UtilizationRates", handle),
            temperature_c=self._query_device("Temperature", handle, _DIE_SENSOR),
            clock_mhz=self._query_device("ClockInfo", handle, _SM_CLOCK),
            memory_clock_mhz=self._query_device("ClockInfo", handle, _MEMORY_CLOCK),
            throttle_reasons=None if mask is None else _name_reasons(mask),
        )

    def _query_device(
        self, name: str, *arguments: object, kind: type[ctypes.c_uint | ctypes.c_ulonglong] = ctypes.c_uint
    ) -> int | None:
        """Return the first value that `nvmlDeviceGet<name>` writes, or None if the driver or the GPU lacks it."""
        function, values = getattr(self._library, f"nvmlDeviceGet{name}", None), (kind * 2)()
        return None if function is None or function(*arguments, values) else int(values[0])
