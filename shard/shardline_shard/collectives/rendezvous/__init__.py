"""How ranks find each other in an epoch, whichever collective they then form."""
