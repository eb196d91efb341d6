from dragon_ms.durable import new_output, write_whole

__all__ = ["new_output", "write_whole"]
