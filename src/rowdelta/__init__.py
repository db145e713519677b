from rowdelta.errors import *
