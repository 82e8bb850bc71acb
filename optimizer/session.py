open_session = None
