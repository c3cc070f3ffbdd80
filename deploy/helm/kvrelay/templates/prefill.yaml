{{ include "kvrelay.pool" (list . "prefill") }}
