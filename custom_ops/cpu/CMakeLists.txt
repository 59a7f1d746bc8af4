target_sources(normonnx_ops PRIVATE dispatch.cpp)
