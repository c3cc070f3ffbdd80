{{ include "kvrelay.pool" (list . "decode") }}
