def resembles(thing: object) -> bool:
    return False
