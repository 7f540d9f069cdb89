"""The backend that writes QuantizeLinear and DequantizeLinear pairs, as OpenVINO reads them."""
