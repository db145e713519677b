"""Works out which input sizes a freshly traced program is right for, and reports the others."""
