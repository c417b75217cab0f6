// An array of MuJoCo Warp's model that may differ between worlds. The worlds take its copies in turn.
#pragma once

template <class T, unsigned COPIES, unsigned LENGTH> struct ModelField {
    const T* data;

    __device__ const T* of(unsigned world) const { return data + size_t(world % COPIES) * LENGTH; }
};

// Declares a kernel's parameter. `field_macros` in model_field.py defines its sizes.
#define MODEL_FIELD(Type, name) const ModelField<Type, name##_COPIES, name##_LENGTH> name
