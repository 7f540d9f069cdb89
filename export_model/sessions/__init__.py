"""onnxruntime's sessions: on a provider with no silent fallback, or on any CPU as a reference."""

from export_model.sessions.opening import Session, SessionError, open_session, run

__all__ = ["Session", "SessionError", "open_session", "run"]
