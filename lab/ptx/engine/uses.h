// For each byte of a buffer, whether a launch writes it, and whether it needs what was there before.
#pragma once
#include "state.h"

class Uses : public Observer {
    Launch& launch;

  public:
    explicit Uses(Launch& launch) : launch(launch) {}

    void accessed(const Access& access) override {
        u8* uses = launch.regions[access.slot].uses;
        if (!uses) return;
        FOR_LANES(lane, access.lanes) {
            for (u8* use = uses + access.offset[lane]; use < uses + access.offset[lane] + access.size; use++) {
                if (access.reads() && !*use) *use = NEEDED;
                if (access.writes()) *use |= WRITTEN;
            }
        }
    }
};
