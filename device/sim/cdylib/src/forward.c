/* Every function of CANN's takes at most ten integers or pointers, and returns one. On x86_64 and
 * aarch64 those all travel alike, and spare ones are harmless, so one prototype serves all. */
typedef unsigned long word;
typedef word (*function)(word, word, word, word, word, word, word, word, word, word);

function ascend_sim_symbol(const char *name);

/* What a call gives if the `missing` fault hides its function. */
#define NOT_SUPPORTED 207000

#define FORWARD(name)                                                                             \
    word name(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j) {   \
        static _Atomic function known;                                                            \
        function target = known;                                                                  \
        if (!target) known = target = ascend_sim_symbol(#name);                                   \
        return target ? target(a, b, c, d, e, f, g, h, i, j) : NOT_SUPPORTED;                     \
    }
